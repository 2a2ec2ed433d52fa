"""Which method reaches an accuracy first, on slow links?"""
