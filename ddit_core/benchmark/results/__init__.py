"""The output files of a comparison: pages and charts."""
