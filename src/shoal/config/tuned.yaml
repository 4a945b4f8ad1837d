# Values that suit particular environments. Names are matched as shell patterns, and later entries win.
[]
