# The clients of the torture campaigns.
foreach(driver history_client call_relay)
    add_executable(${driver} drivers/${driver}.c drivers/call.c)
    target_link_libraries(${driver} PRIVATE rdmakv_static)
endforeach()
