"""Builds the one package `sameloss`. Its subpackages are links to the folders beside this file."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
FOLDERS = ("common", "suite", "torch_cases", "paddle_cases")
# By their real folders, so that a build does not depend on links surviving an archive.
PACKAGES = find_packages(include=[f"{folder}*" for folder in FOLDERS])

setup(
    name="sameloss",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "sameloss/__init__.py").read_text())[0],
    description="Does a PaddlePaddle or PyTorch run that is saved and loaded reach the same loss?",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=["sameloss", *(f"sameloss.{package}" for package in PACKAGES)],
    package_dir={f"sameloss.{folder}": folder for folder in FOLDERS},
    package_data={"": ["py.typed", "*.toml", "*.html", "*.css", "*.js"]},
    entry_points={"console_scripts": ["sameloss = sameloss.suite.cli.main:main"]},
    install_requires=[
        "autograd>=1.7",
        "jinja2>=3",
        "ml_dtypes>=0.4",
        "msgspec>=0.19",
        "numpy>=1.24",
        "packaging>=22",
        "parameterized>=0.9",
        "plotly>=5",
        "psutil>=5.9",
        "rich>=13.8",
        "tomli>=2; python_version < '3.11'",
        "unittest-xml-reporting>=3.2",
        "webencodings>=0.5",
    ],
    extras_require={
        "torch": ["torch>=2.8"],
        "paddle": ["paddlepaddle>=3.2.2", "setuptools"],
        # PyPI's builds end at 2.6.2, so this needs Paddle's own index: see docs/gpus.md.
        "paddle-gpu": ["paddlepaddle-gpu>=3.2.2", "setuptools"],
        "dev": [
            "accelerate",
            "build",
            "hypothesis",
            "import-linter>=2.18",
            "lightning",
            "lxml",
            "mypy",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "safetensors",
            "torchao",
            "torchdata",
            "transformers",
            "types-psutil",
            "types-webencodings",
        ],
    },
)
