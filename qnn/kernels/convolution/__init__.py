"""The algorithms behind convolution and linear layers, and the choice between them."""
