"""HTTP. Each dialect translates its bodies into a `Call`'s choices, and their completions back."""
