"""The JSON document that declares a graph, and the graph that it becomes."""
