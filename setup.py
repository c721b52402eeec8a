"""Installs the top-level dataset_conversion directory as daunet.dataset_conversion."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["daunet", "daunet.*"]), "daunet.dataset_conversion"],
    package_dir={"daunet": "daunet", "daunet.dataset_conversion": "dataset_conversion"},
)
