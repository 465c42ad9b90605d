"""CenterPoint. Start at `model.py`; `config.py` can be imported without PyTorch."""
