"""The strategies that the kit is tested with, in a module for each kind."""
