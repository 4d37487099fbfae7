"""Where the decisions of tuning come from. The search itself is in src/autotune."""
