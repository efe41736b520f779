"""The layers of neural networks that are neither spatial nor attention."""
