# Builds the addon alone, when the package is installed. A checkout uses scripts/build.
{
  "targets": [
    {
      "target_name": "veer",
      # One translation unit, because napi.h takes longer to compile than any source file.
      "actions": [
        {
          "action_name": "join_sources",
          "inputs": ["<!@(ls native/*.cc)"],
          "outputs": ["<(INTERMEDIATE_DIR)/all.cc"],
          "action": ["sh", "-c", "cat native/*.cc ><(INTERMEDIATE_DIR)/all.cc"],
          "process_outputs_as_sources": 1
        }
      ],
      "include_dirs": ["native", "<(node_root_dir)/include", "<!(node -p \"require('node-addon-api').include_dir\")"],
      "defines": ["NAPI_VERSION=8", "NAPI_CPP_EXCEPTIONS"],
      "cflags_cc!": ["-fno-exceptions"],
      "cflags_cc": ["-fexceptions", "-fvisibility=hidden", "-O1"],
      "ldflags": ["-Wl,-z,nodelete"],
      "libraries": ["-lbpf"]
    }
  ]
}
