"""Sessions on Ray. Replicas of the API pass each call to the host that owns its session."""
