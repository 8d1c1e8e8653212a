"""Graph algorithms, as loops of products that run on the workers. An entry (i, j) is an edge from i to j."""
