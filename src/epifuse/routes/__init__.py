"""The three ways to run a call. Each makes a Plan without a GPU, and binds it to a device."""
