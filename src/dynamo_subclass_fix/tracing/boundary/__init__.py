"""How instances enter and leave a graph or a subgraph, which holds plain tensors only."""
