lamella_library(fuse SOURCES call.cpp channel.cpp node.cpp server.cpp PUBLIC lamella_transport)
