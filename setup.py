from pathlib import Path

from setuptools import find_packages, setup

README = Path(__file__).with_name("README.md")
EXAMPLES = ["numpy", "tqdm"]
EXPORT = ["numpy", "safetensors>=0.5", "tqdm"]
# The integrations override methods of these libraries, so the bounds are the series that we test with.
ACCELERATE = ["accelerate>=1.16,<2"]
TRANSFORMERS = [*ACCELERATE, "transformers>=5.27,<6"]
PEFT = [*TRANSFORMERS, "peft>=0.22"]
LIGHTNING = ["lightning>=2.6,<3"]
# New releases of the linters add findings, so they are held to one series.
LINTERS = ["mypy~=2.5.0", "ruff~=0.17.0"]
TESTS = [
    "expecttest>=0.3",
    "hypothesis>=6",
    "matplotlib>=3.8",
    "pytest>=8",
    "pytest-xdist>=3.5",
    "setuptools>=70.1",
]
# An S3 client, and a server for it on the loopback interface. `moto[server]` would add all of AWS.
S3_TESTS = ["s3fs>=2025.1", "moto[s3]>=5", "flask>=3", "flask-cors>=4"]

setup(
    name="fsdp_flat",
    version="0.4.0",
    description="Fully sharded data parallel training on flat parameters, with the API of PyTorch's FSDP1",
    long_description=README.read_text(encoding="utf-8") if README.exists() else "",
    long_description_content_type="text/markdown",
    author="the fsdp_flat authors",
    license="BSD-3-Clause",
    packages=find_packages(include=["fsdp_flat", "fsdp_flat.*"]),
    package_data={"fsdp_flat": ["py.typed"]},
    python_requires=">=3.10",
    install_requires=["torch>=2.11"],
    extras_require={
        "examples": EXAMPLES,
        "export": EXPORT,
        "accelerate": ACCELERATE,
        "transformers": TRANSFORMERS,
        "peft": PEFT,
        "lightning": LIGHTNING,
        "dev": [*EXAMPLES, *EXPORT, *PEFT, *LIGHTNING, *LINTERS, *TESTS, *S3_TESTS],
    },
    classifiers=[
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
