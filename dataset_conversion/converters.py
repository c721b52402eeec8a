"""`convert`: create datasets from a public download, with the converter of that name."""

from daunet.dataset_conversion import cc359

from daunet.datasets import Dataset
from daunet.errors import match_name
from daunet.workspace import PathLike, Workspace, expand_path

CONVERTERS = {"cc359": cc359.convert}


def convert(
    converter: str,
    download: PathLike,
    masks: str = "staple",
    workspace: PathLike | None = None,
    *,
    overwrite: bool = False,
) -> list[Dataset]:
    """Convert a public download, and return the datasets that were created or updated.

    Args:
        converter: "cc359" creates CC359, and CC359_tissue if the download has tissue masks.
        download: A zip archive, or a directory of archives or extracted files.
        masks: The brain masks of CC359: "staple", "ml" or "manual".
        workspace: The workspace directory. By default $DAUNET_WORKSPACE, else ./daunet_workspace.
        overwrite: Replace files that were edited in the dataset.
    """
    convert_download = CONVERTERS[match_name("converter", converter, CONVERTERS)]
    return convert_download(expand_path(download), masks, Workspace.locate(workspace), overwrite)
