"""The mathematics: modules from a batch to a dict of losses."""
