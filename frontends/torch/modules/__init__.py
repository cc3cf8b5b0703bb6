"""The subclasses of ``torch.nn``'s six recurrent modules, and ``convert``."""
