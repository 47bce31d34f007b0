"""From flags, YAML files and recipes to a command's config."""
