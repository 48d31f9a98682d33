"""The operations of a step: `interface` states them; `reference`, `cpu` and `gpu` implement them."""
