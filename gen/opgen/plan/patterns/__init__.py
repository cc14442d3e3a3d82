"""How each pattern spreads its work over threads. The templates of the same names describe the layouts."""
