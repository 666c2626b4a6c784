"""The HTTP service: sessions that hold graphs, and the routes to them."""
