from lazyckpt._base.budget import Budget  # noqa: F401
