"""Speed beside peers. See docs/performance.md."""
