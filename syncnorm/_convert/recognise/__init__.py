"""Finding out what a hand-written norm computes, by running it on meta tensors."""
