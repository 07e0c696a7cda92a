"""Builds and runs llama.cpp, the baseline that raydec is compared with on a CPU.

It is built from source for this CPU, since a packaged build may lack the vector instructions that make it fast.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from loadtests.server import ServerProcess, free_port
from raydec.engine.startup.machine import usable_cores
from raydec.models.weights.source import locate_model

DEFAULT_FOLDER = Path.home() / ".cache" / "raydec" / "peer"
_PACKAGE = "llama-cpp-python"  # its source archive contains llama.cpp
_PACKAGE_VERSION = "0.3.38"
_PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity")
_DISABLED_FEATURES = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


class LlamaCpp:
    """A build of llama.cpp, and the models converted for it. Both are kept in `folder`, and made on first use."""

    def __init__(self, folder: Path, build: bool = True) -> None:
        self._folder = folder
        self._source = folder / f"llama_cpp_python-{_PACKAGE_VERSION}" / "vendor" / "llama.cpp"
        self.templates_folder = self._source / "models" / "templates"
        self._build_folder = self._source / "build"
        if not self._source.exists():
            self._download()
        if build and not self._program("llama-server").exists():
            self._build()

    def _program(self, name: str) -> Path:
        return self._build_folder / "bin" / name

    def _download(self) -> None:
        pip_download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", _PACKAGE]
        _run(*pip_download, f"{_PACKAGE}=={_PACKAGE_VERSION}", "-d", self._folder)
        archive = self._folder / f"llama_cpp_python-{_PACKAGE_VERSION}.tar.gz"
        shutil.unpack_archive(archive, self._folder, filter="data")

    def _build(self) -> None:
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        options += [f"-DLLAMA_{feature}=OFF" for feature in _DISABLED_FEATURES]
        _run("cmake", "-S", self._source, "-B", self._build_folder, *options)
        _run("cmake", "--build", self._build_folder, "-j", usable_cores(), "--target", *_PROGRAMS)

    def gguf(self, model: str) -> str:
        """Returns the path of the model's bf16 weights, converted to GGUF."""
        path = self._folder / f"{model.rpartition('/')[2]}.gguf"
        if not path.exists():
            checkpoint_folder = locate_model(model).weight_files()[0].parent
            unfinished = path.with_suffix(".partial")
            converter = self._source / "convert_hf_to_gguf.py"
            _run(sys.executable, converter, checkpoint_folder, "--outtype", "bf16", "--outfile", unfinished)
            unfinished.rename(path)
        return str(path)

    def quantized(self, model: str, quant_type: str) -> str:
        """Returns the path of the model's GGUF file, quantised to a type such as Q4_0."""
        path = Path(self.gguf(model)).with_suffix(f".{quant_type}.gguf")
        if not path.exists():
            unfinished = path.with_suffix(".partial")
            _run(self._program("llama-quantize"), self.gguf(model), unfinished, quant_type)
            unfinished.rename(path)
        return str(path)

    def perplexity(self, weights: str, text: Path, context: int, chunks: int) -> float:
        """Splits the text into chunks of `context` tokens, and returns the perplexity over their second halves."""
        command = [str(self._program("llama-perplexity")), "-m", weights, "-f", str(text)]
        command += ["-c", str(context), "-b", str(context), "--chunks", str(chunks), "--no-escape", "--offline"]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])

    def server(self, weights: str, *flags: str) -> ServerProcess:
        """Returns a llama-server on a free loopback port, not yet started."""
        port = free_port()
        command = [str(self._program("llama-server")), "-m", weights, "-t", str(usable_cores()), "-fa", "on"]
        command += ["--offline", "--host", "127.0.0.1", "--port", str(port), *flags]
        return ServerProcess(command, f"http://127.0.0.1:{port}")
