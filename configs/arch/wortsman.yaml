# The decoder of Wortsman et al. Its parts are the defaults in repro/config/schema.py.
{}
