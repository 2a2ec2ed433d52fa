"""Are the profiler's measurements right, and are the planned schedules good?"""
