"""Run these tests on a vLLM that has no CPU build: `python -m tests.vllm.newer 0.35.0 [pytest's arguments]`.

It takes the Python of the makers' wheel, and the compiled kernels of the CPU build that is installed.
Their model runner needs Triton, which then runs in its interpreter.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HASHES = {  # of the wheels for x86-64
    "0.33.0": "4b6bdec4ab269990bf70d45a3c1e94c3760a27064513760193b26d6f0da883aa",
    "0.34.0": "79ca4b3cd74aec08c4bf476bdf0cb15735b605ae5368526a2faae1e30f044ca2",
    "0.35.0": "c1d271311e83a8272ef2b596f28f1145599dde26acdcc38046bb306fc762475b",
}


def assemble(version, folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        requirement, unpacked = Path(scratch, "wheel.txt"), Path(scratch, "unpacked")
        requirement.write_text(f"vllm=={version} --hash=sha256:{HASHES[version]}")
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch, "-r", requirement]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(
                unpacked, [name for name in wheel.namelist() if name.endswith((".py", ".jinja", "METADATA"))]
            )
        for kernels in Path(importlib.util.find_spec("vllm").origin).parent.glob("*.so"):
            (unpacked / "vllm" / kernels.name).symlink_to(kernels)
        install = ["install", "--quiet", "--no-deps", "--target", unpacked, "orjson==3.13.0"]  # their server needs it
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        with (unpacked / "vllm" / "triton_utils" / "importing.py").open("a") as file:
            file.write("HAS_TRITON = True\n")  # it looks for a driver, which the interpreter does without
        unpacked.rename(folder)


def main(version, *arguments):
    if version not in HASHES:
        sys.exit(f"the versions are {', '.join(HASHES)}")
    folder = Path(os.environ.get("NEWER_VLLM_DIR", sys.prefix), f"vllm-{version}")
    if not folder.exists():
        assemble(version, folder)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1")
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *(arguments or ["tests/vllm", "-m", "not all_pairs"])])


if __name__ == "__main__":
    main(*sys.argv[1:])
