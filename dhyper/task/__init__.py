"""From task runs to rows and features that can be aligned, clustered or decoded."""
