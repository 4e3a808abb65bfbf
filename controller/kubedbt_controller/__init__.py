"""The controller: syncs sources, parses them in Jobs, publishes graphs, serves the store."""
