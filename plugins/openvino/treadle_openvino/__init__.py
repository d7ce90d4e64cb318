"""The `openvino` backend. Its modules are private."""
