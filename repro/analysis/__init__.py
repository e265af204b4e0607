"""One run's verdict, causes and alerts, computed from its logs. Imports no torch."""
