"""The bridge to JAX. Ops take JAX arrays without this import."""

__all__: list[str] = []
