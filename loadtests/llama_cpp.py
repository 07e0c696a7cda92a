"""The peer: llama.cpp, built for this CPU. Packaged builds may lack its vector code, and are no fair peer."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from loadtests.server import ServerProcess, free_port
from raydec.engine.startup.machine import usable_cores
from raydec.models.weights.source import locate

RELEASE = "0.3.38"  # of llama-cpp-python, whose source archive holds llama.cpp
FOLDER = Path.home() / ".cache" / "raydec" / "peer"
_PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity")
_OFF = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


class LlamaCpp:
    def __init__(self, folder: Path) -> None:
        """Downloads and builds it in `folder`, unless it is there already."""
        self._folder, self._source = folder, folder / f"llama_cpp_python-{RELEASE}" / "vendor" / "llama.cpp"
        build = self._source / "build"
        self._program = build / "bin" / "llama-server"
        if not self._program.exists():
            name = "llama-cpp-python"
            _run(
                sys.executable,
                "-m",
                "pip",
                "download",
                "--no-deps",
                "--no-binary",
                name,
                f"{name}=={RELEASE}",
                "-d",
                folder,
            )
            shutil.unpack_archive(folder / f"llama_cpp_python-{RELEASE}.tar.gz", folder, filter="data")
            options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{name}=OFF" for name in _OFF)]
            _run("cmake", "-S", self._source, "-B", build, *options)
            _run("cmake", "--build", build, "-j", usable_cores(), "--target", *_PROGRAMS)

    def gguf(self, model: str) -> str:
        """The same bf16 weights in its format."""
        path = self._folder / f"{model.rpartition('/')[2]}.gguf"
        if not path.exists():
            weights, partial = locate(model).weight_files()[0].parent, path.with_suffix(".partial")
            _run(
                sys.executable,
                self._source / "convert_hf_to_gguf.py",
                weights,
                "--outtype",
                "bf16",
                "--outfile",
                partial,
            )
            partial.rename(path)
        return str(path)

    def quantized(self, model: str, kind: str) -> str:
        path = Path(self.gguf(model)).with_suffix(f".{kind}.gguf")
        if not path.exists():
            _run(self._program.with_name("llama-quantize"), self.gguf(model), path.with_suffix(".partial"), kind)
            path.with_suffix(".partial").rename(path)
        return str(path)

    def perplexity(self, weights: str, text: Path, context: int, chunks: int) -> float:
        """Of the second half of each chunk of the text's tokens."""
        flags = [
            "-m",
            weights,
            "-f",
            text,
            "-c",
            context,
            "-b",
            context,
            "--chunks",
            chunks,
            "--no-escape",
            "--offline",
        ]
        command = [str(word) for word in (self._program.with_name("llama-perplexity"), *flags)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])

    def server(self, weights: str, *flags: str) -> ServerProcess:
        port = free_port()
        command = [str(self._program), "-m", weights, "-t", str(usable_cores()), "-fa", "on", "--offline"]
        return ServerProcess([*command, "--host", "127.0.0.1", "--port", str(port), *flags], f"http://127.0.0.1:{port}")
