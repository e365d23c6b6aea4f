"""An OCR-D processor that binarizes pages with PyTorch, under a cap that its operator sets."""
