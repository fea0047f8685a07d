"""The models that `make_onnx_models.py` exports, and the layout of a case."""
