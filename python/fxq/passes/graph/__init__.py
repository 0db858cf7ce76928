"""Tools for reading and rewriting a graph, which several passes share."""
