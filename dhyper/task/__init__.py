"""From task runs to rows and features that can be clustered or decoded."""
