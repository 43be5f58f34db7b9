"""A host's readings as Prometheus series. Needs the extra `prometheus`."""

from gpuhal.integrations.prometheus.collector import DEFAULT_METRICS, Collector, serving

__all__ = ["DEFAULT_METRICS", "Collector", "serving"]
