// c = a + b. To rebuild add.spv:
//   glslangValidator --target-env vulkan1.1 -g0 add.comp -o add.spv
#version 450

layout(local_size_x = 128) in;

layout(binding = 0) readonly buffer A { float a[]; };
layout(binding = 1) readonly buffer B { float b[]; };
layout(binding = 2) writeonly buffer C { float c[]; };

void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < c.length()) c[i] = a[i] + b[i];
}
