"""The front end: decorators, the recording of graphs, and the way from there to a run or a bundle."""
