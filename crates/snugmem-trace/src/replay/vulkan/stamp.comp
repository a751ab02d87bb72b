// Writes or checks evenly spaced runs of words in one block. To rebuild stamp.spv:
//   glslangValidator --target-env vulkan1.2 -g0 stamp.comp -o stamp.spv
#version 450
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

layout(local_size_x = 128) in;

layout(buffer_reference, std430, buffer_reference_align = 4) buffer Word { uint value; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Damage { uint tag; uint word; };

layout(push_constant, std430) uniform Job {
    uvec2 block;  // the block's address
    uvec2 damage; // where to report, or zero to write
    uint tag;
    uint first;   // the first word of the first run
    uint stride;  // words from one run to the next
    uint run;     // words in a run
    uint runs;
    uint words;   // words in the block
} job;

void main() {
    uint index = gl_GlobalInvocationID.x;
    uint word = job.first + index / job.run * job.stride + index % job.run;
    if (index / job.run >= job.runs || word >= job.words) return;

    uint carry;
    uint low = uaddCarry(job.block.x, word << 2, carry);
    Word place = Word(uvec2(low, job.block.y + (word >> 30) + carry));
    // It differs between tags and between offsets, so that a shifted copy shows too.
    uint expected = (job.tag * 0x9e3779b1u ^ word) * 0x85ebca6bu;

    if (job.damage == uvec2(0)) {
        place.value = expected;
    } else if (place.value != expected) {
        // The first block that is damaged keeps the report. Any of its damaged words will do.
        Damage report = Damage(job.damage);
        if (report.tag == 0) {
            report.word = word;
            report.tag = job.tag;
        }
    }
}
