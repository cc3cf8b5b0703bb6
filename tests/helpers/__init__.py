"""What the tests share. It uses rnnl's public API only, and none of rnnl's mathematics."""
