"""`inspect_domains`: an HTML page that compares the domains of a dataset before any training."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from daunet.datasets import open_dataset
from daunet.errors import DaunetError
from daunet.inspection.profiles import (
    MIN_SUBJECTS,
    DomainProfiles,
    ScanProfile,
    Separability,
    measure_separability,
    profile_domains,
)
from daunet.output_manifest import OutputManifest
from daunet.visualization.curves import plot_histograms
from daunet.visualization.figures import encode_data_uri, encode_png, figure_style
from daunet.visualization.html import has_title, render_page
from daunet.visualization.overlays import WINDOW_PERCENTILES, plot_slice_row
from daunet.workspace import PathLike, Workspace, expand_path

log = logging.getLogger(__name__)

TEMPLATE = Path(__file__).with_name("page.html")
SEPARABLE_ACCURACY = 0.9
LENGTH_RATIO_THRESHOLD = 1.2  # a larger ratio between domains is reported
INTENSITY_RATIO_THRESHOLD = 2


@dataclass(frozen=True)
class DomainSummary:
    """The training scans of one domain. Lengths have (minimum, median, maximum) as rows and RAS axes as columns."""

    scans: int
    subjects: int
    spacing_mm: np.ndarray  # (3, 3)
    field_of_view_mm: np.ndarray  # (3, 3)
    orientations: dict[str, int]  # scan counts by stored axis codes
    intensity_range: np.ndarray  # per channel, the median over scans of the 99th minus the 1st percentile

    @classmethod
    def from_profiles(cls, scans: Sequence[ScanProfile]) -> Self:
        ranges = [[np.ptp(np.quantile(channel.raw, (0.01, 0.99))) for channel in scan.channels] for scan in scans]
        return cls(
            scans=len(scans),
            subjects=len({scan.case.subject for scan in scans}),
            spacing_mm=np.quantile([scan.spacing_mm for scan in scans], (0, 0.5, 1), axis=0),
            field_of_view_mm=np.quantile([scan.field_of_view_mm for scan in scans], (0, 0.5, 1), axis=0),
            orientations=dict(Counter(scan.orientation for scan in scans).most_common()),
            intensity_range=np.median(ranges, axis=0),
        )


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_domains`."""

    page: Path
    verdict: list[str]  # the conclusion, followed by one sentence per difference in geometry or intensity range
    domains: dict[str, DomainSummary]
    separability: Separability | None  # None unless two domains have MIN_SUBJECTS subjects each


def inspect_domains(dataset: PathLike, output: PathLike | None = None, workspace: PathLike | None = None) -> Inspection:
    """Compare the training images of the domains, and write one self-contained HTML page.

    Args:
        dataset: A name in the workspace, or the directory of an nnU-Net or Decathlon dataset.
        output: The HTML file. By default `results/NAME/domains.html` in the workspace.
        workspace: By default $DAUNET_WORKSPACE, or else ./daunet_workspace.
    """
    paths = Workspace.locate(workspace)
    data = open_dataset(dataset, paths)
    page = expand_path(output) if output else paths.results / data.name / "domains.html"
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise DaunetError(f"Expected the path of an HTML file as output, such as domains.html, got {page}.")
    manifest = OutputManifest(page.parent, lambda path: has_title(path, f"The domains of {data.name}"))
    source = f"daunet_inspect {data.name}"
    manifest.check([page], source)
    domains = profile_domains(data)
    if not domains:
        raise DaunetError(f"Dataset {data.name} has only test scans. Add training scans with daunet_import.")

    summaries = {domain: DomainSummary.from_profiles(scans) for domain, scans in domains.items()}
    separability = measure_separability(domains)
    inspection = Inspection(page, _format_conclusion(summaries, separability), summaries, separability)
    channels = [_render_channel(domains, index) for index in range(len(data.modalities))]
    with manifest.write(page, source) as partial_path:
        partial_path.write_bytes(render_page(TEMPLATE, dataset=data.name, channels=channels, **vars(inspection)))
    log.info("%s\nReport: %s", "\n".join(inspection.verdict), page)
    return inspection


def _render_channel(domains: DomainProfiles, index: int) -> dict[str, Any]:
    """Return the data URIs of the histograms of channel `index`, and of each domain's example slices."""
    raw, normalized, slices = {}, {}, {}
    for domain, scans in domains.items():
        channels = {scan.case.name: scan.channels[index] for scan in scans}
        raw[domain] = np.concatenate([channel.raw for channel in channels.values()])
        normalized[domain] = np.concatenate([channel.normalized for channel in channels.values()])
        slices[domain] = [(name, channel.thumbnail, channel.thumbnail_spacing_mm) for name, channel in channels.items()]
    window = np.percentile(np.concatenate(list(normalized.values())), WINDOW_PERCENTILES)
    with figure_style():
        histograms = plot_histograms({"raw intensity": raw, "normalized intensity": normalized})
        examples = {domain: encode_data_uri(encode_png(plot_slice_row(slices[domain], window))) for domain in domains}
        return {"histograms": encode_data_uri(encode_png(histograms)), "examples": examples}


def _format_conclusion(summaries: Mapping[str, DomainSummary], separability: Separability | None) -> list[str]:
    if len(summaries) == 1:
        return [f"Only {next(iter(summaries))} has training scans. Add a second domain with daunet_import."]
    sentences = [_format_separability(separability)]
    if separability and (excluded := [domain for domain in summaries if domain not in separability.subjects]):
        sentences.append(f"Not classified, with fewer than {MIN_SUBJECTS} subjects: {', '.join(excluded)}.")
    domains = summaries.values()
    if (ratio := _compute_max_ratio([domain.spacing_mm[1] for domain in domains])) > LENGTH_RATIO_THRESHOLD:
        sentences.append(f"Voxel sizes differ by up to {ratio:.1f} times. Resampling equalizes spacing, but not blur.")
    if (ratio := _compute_max_ratio([domain.field_of_view_mm[1] for domain in domains])) > LENGTH_RATIO_THRESHOLD:
        sentences.append(f"Fields of view differ by up to {ratio:.1f} times, so the visible anatomy may differ.")
    if (ratio := _compute_max_ratio([domain.intensity_range for domain in domains])) > INTENSITY_RATIO_THRESHOLD:
        sentences.append(f"Raw intensity ranges differ by up to {ratio:,.0f} times. See the normalized histograms.")
    if len(orientations := sorted({code for domain in domains for code in domain.orientations})) > 1:
        sentences.append(f"Stored orientations differ ({', '.join(orientations)}). daunet reorients every scan.")
    return sentences


def _format_separability(separability: Separability | None) -> str:
    if separability is None:
        return f"Too few scans to classify the domains: at least two domains need {MIN_SUBJECTS} or more subjects each."
    score = f"a linear classifier has {separability.accuracy:.0%} balanced accuracy (chance: {separability.chance:.0%})"
    if separability.interval[0] <= separability.chance:
        return f"No significant difference in appearance after normalization: {score}. Try the Baseline first."
    degree = "clearly" if separability.accuracy >= SEPARABLE_ACCURACY else "partly"
    return (
        f"The domains are {degree} separable after normalization: {score}. "
        "A model trained on one may score lower on another, so compare Auto with the Baseline."
    )


def _compute_max_ratio(vectors: Sequence[np.ndarray]) -> float:
    """Return the largest ratio between two of `vectors` in any component whose minimum is positive, at least 1."""
    low, high = np.min(vectors, axis=0), np.max(vectors, axis=0)
    return float(np.max(high[low > 0] / low[low > 0], initial=1))
