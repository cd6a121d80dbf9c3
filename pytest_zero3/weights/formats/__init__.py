"""One reader per format. Each gives ``Weights``, or raises ``Damaged`` or ``Zero3Error``."""
