"""Running a model that has no family, with a spec that is derived from trial calls of its stock pipeline."""
