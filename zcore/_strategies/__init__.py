"""What a plugin implements, and the trivial strategies of the kernel."""
