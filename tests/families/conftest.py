from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--llama-cpp", type=Path, help="llama.cpp's source, for its GGUF converter")
    parser.addoption("--llama-quantize", type=Path, help="that program, for the k-formats")
