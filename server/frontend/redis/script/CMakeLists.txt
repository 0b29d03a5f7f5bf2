target_sources(rkv_resp PRIVATE commands.c)
