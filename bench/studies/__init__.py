"""Side studies that build on the core, which never imports them: customisation, difficulty and the papers' tables."""
