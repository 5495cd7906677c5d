"""`bench tls`: real TLS 1.3 connections, post-quantum and SKA-keyed, across an emulated link."""
